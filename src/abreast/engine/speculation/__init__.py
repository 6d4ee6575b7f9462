"""Exact speculative decoding: a step computes guessed tokens too, and keeps those that were right.

A draw depends only on the logits, the seed and the position. So each row of a draft draws the
token that plain decoding would, and the draft is accepted for as long as it agrees with them.
"""
