"""The reward routes, which put a Grader behind each trainer's protocol."""
