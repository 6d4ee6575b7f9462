# Lu et al. 2021 (Geometry3K), asked as open questions.
description: Geometry problems with diagrams, 601 rows
source: hiyouga/geometry3k
split: test
columns:
  choices: ""
prompt_template: |-
  {prompt}

  Work through the problem step by step, then give the final answer in \boxed{}.
grader: math
