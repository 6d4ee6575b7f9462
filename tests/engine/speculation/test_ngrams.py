"""What the n-gram drafter guesses, on either device."""

import pytest
import torch

from abreast.engine.kernels.draft_records import LONGEST_DRAFT, Drafts
from abreast.engine.scheduling.sequence import Prompt, Sequence
from abreast.engine.speculation.ngrams import NgramDrafter

VOCABULARY = 200_000
PHRASE = list(range(150_000, 150_020))


class Replies:
    """A drafter with a prompt in each slot."""

    def __init__(self, device, *prompts, cache_tokens=100_000):
        self.device = torch.device(device)
        self.drafter = NgramDrafter(len(prompts), cache_tokens, VOCABULARY, self.device)
        tokens = torch.zeros(len(prompts), LONGEST_DRAFT, dtype=torch.int32, device=device)
        self.drafts = Drafts(tokens, tokens.float())
        sequences = [Sequence(Prompt(prompt), 10_000) for prompt in prompts]
        for slot, sequence in enumerate(sequences):
            sequence.slot = slot
        self.drafter.start(sequences)

    def write(self, slot, tokens):
        """Add tokens to a reply, three a step. Returns its draft, and the chances."""
        for at in range(0, len(tokens), 3):
            some = tokens[at : at + 3]
            row = torch.tensor([slot, len(some), *some, 7], dtype=torch.int32, device=self.device)
            self.drafter.propose(row[:1], row[2:, None], row[1:2], self.drafts)
        return self.drafts.tokens[slot].tolist(), self.drafts.chances[slot].tolist()


def test_it_continues_a_phrase_of_the_prompt_and_one_of_the_reply(device):
    replies = Replies(device, [*range(30), *PHRASE, *range(40, 45)])
    draft, chances = replies.write(0, PHRASE[:8])
    assert draft == PHRASE[8:15]
    # Four orders have seen it once, and each leaves two thirds of the chance to the next.
    assert chances == pytest.approx([(1 - (2 / 3) ** 4) ** n for n in range(1, 8)], rel=1e-5)
    assert replies.write(0, [*range(500, 520), 500, 501])[0] == list(range(502, 509))


def test_the_end_of_the_prompt_leads_into_the_reply(device):
    replies = Replies(device, [*PHRASE, 1, PHRASE[5], 2, 1, PHRASE[5], 2, *PHRASE[:5]])
    assert replies.write(0, PHRASE[5:6])[0] == PHRASE[6:13]


def test_samples_of_one_prompt_share_their_replies_and_other_prompts_do_not(device):
    replies = Replies(device, [1, 2], [1, 2], [1, 3])
    replies.write(0, PHRASE)
    assert replies.write(1, PHRASE[:2])[0] == PHRASE[2:9]
    assert replies.write(2, PHRASE[:2])[1] == [0] * LONGEST_DRAFT


def test_the_token_that_followed_most_outlasts_one_exception(device):
    text = [9, 5, 100, 9, 5, 101, 9, 5, 102, 9, 6, 103, 9]
    assert Replies(device, [1]).write(0, text)[0][0] == 5


def test_a_token_outside_the_vocabulary_is_never_drafted(device):
    replies = Replies(device, [1, 2, *[VOCABULARY + 5] * 9, 3])
    assert max(replies.write(0, [1, 2])[0]) < VOCABULARY


def test_a_full_table_forgets_old_text_and_still_learns(device):
    replies = Replies(device, PHRASE, cache_tokens=64)
    replies.write(0, list(range(1500)))
    assert replies.drafter._ngrams.table.numel() == 512
    assert replies.write(0, PHRASE[:3])[1][0] == 0
    assert replies.write(0, [*range(5000, 5012), 5000, 5001])[0][:3] == [5002, 5003, 5004]
