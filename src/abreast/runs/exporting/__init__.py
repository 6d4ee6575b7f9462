"""`abreast export`: a run's prompts and replies as conversations to train on."""
