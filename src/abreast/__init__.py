"""Data-parallel LLM and vision-language inference for evaluation and RL rewards."""
