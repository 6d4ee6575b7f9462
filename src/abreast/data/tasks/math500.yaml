# Hendrycks et al. 2021 (MATH), in the subset of Lightman et al. 2023.
description: Competition problems in seven subjects, 500 rows
source: HuggingFaceH4/MATH-500
split: test
prompt_template: |-
  {prompt}

  Work through the problem step by step, then give the final answer in \boxed{}.
grader: math
by: [subject, level]
