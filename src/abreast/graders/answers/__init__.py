"""Answer extraction, which the `choice`, `exact` and `math` graders share. It has four stages:

1. Drop reasoning and end tokens: `abreast/reasoning.py`.
2. Normalize Unicode and markup: `normalize.py`.
3. Find the stated answer: `find.py`. It looks in boxes, tags and JSON (`places.py`), then after
   phrases such as "the answer is" (`statements.py`). It skips what the reply denies
   (`denials.py`), and collects any other guesses that come with the answer (`hedges.py`, by the
   words that `links.py`, `other_cases.py`, `repeated_answers.py` and `open_questions.py` read).
   `keywords.py` and `explanation.py` spare most replies that work.
4. Read it. Each grader has a Reader, which knows what its kind of answer looks like.
"""
