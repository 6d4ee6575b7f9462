"""Why two engines disagree: rounding, or a fault in the prompt, sampling, vision or the model."""
