# Cobbe et al. 2021, "Training Verifiers to Solve Math Word Problems".
description: Grade-school word problems, 1,319 rows
source: openai/gsm8k
subset: main
split: test
prompt_template: |-
  {prompt}

  Work through the problem step by step, then give the final answer in \boxed{}.
grader: math
