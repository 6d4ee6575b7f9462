# The Mathematical Association of America's 2024 AIME I and II.
description: AIME 2024, 30 rows, 16 samples each
source: HuggingFaceH4/aime_2024
split: train
prompt_template: |-
  {prompt}

  Work through the problem step by step, then give the final answer in \boxed{}.
grader: math
# With so few rows, one sample of each would be mostly noise.
samples: 16
sampling:
  temperature: 0.6
  top_p: 0.95
  max_tokens: 32768
