# Luo et al. 2025 (EditScore). People chose the better edit of each pair, and MODEL is the judge.
description: Pairs of image edits, with MODEL as the judge
source: EditScore/EditReward-Bench
split: train
grader: edit
pairwise: true
