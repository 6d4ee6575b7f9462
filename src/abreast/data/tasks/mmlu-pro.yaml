# Wang et al. 2024 (MMLU-Pro). Zero-shot, where the paper's main table has five shots.
description: Ten-way multiple choice in 14 fields, about 12,000 rows
source: TIGER-Lab/MMLU-Pro
split: test
prompt_template: |-
  {prompt}

  {choices}

  Think step by step, then end with "The answer is (X)", where X is the letter of your choice.
grader: choice
by: [category]
