import random

from core_engine.engine.speculation.lookup import Repeats


class Counted(list):
    """Counts the tokens that are read."""

    reads = 0

    def __getitem__(self, index):
        found = super().__getitem__(index)
        self.reads += len(found) if isinstance(index, slice) else 1
        return found


def following(repeats, count=4):
    repeats.catch_up(2048)
    return repeats.following(count) if repeats.chances(count) else None


def test_the_longest_match_wins_and_then_the_latest():
    tokens = [1, 2, 3, 4, 10, 11, 9, 3, 4, 20, 21, 8, 3, 4, 30, 31, 7]
    assert following(Repeats([*tokens, 1, 2, 3, 4], [4, 2]), 2) == [10, 11]
    assert following(Repeats([*tokens, 3, 4], [4, 2]), 2) == [30, 31]
    assert following(Repeats([*tokens, 4], [4, 2])) is None


def test_text_that_runs_out_goes_round_again():
    assert following(Repeats([9, 1, 2, 3, 1, 2], [2]), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_a_copy_is_followed_past_a_line_that_stands_twice():
    original = [1, 2, 3, 50, 51, 52, 4, 5, 6, 50, 51, 52, 7, 8]
    repeats = Repeats(tokens := [*original, 1, 2], [2])
    for token in original[2:]:
        assert following(repeats, 1) == [token]
        tokens.append(token)


def test_chances_follow_what_would_have_been_right():
    def chance(next_token):
        repeats = Repeats(tokens := [1, 2, 3], [2])
        for number in range(50):
            tokens += [100 + number, 1, 2, next_token(number)]
        tokens += [99, 1, 2]
        repeats.catch_up(10)
        return repeats.chances(1)[0]

    assert chance(lambda number: 1000 + number) < 0.05 and chance(lambda _: 3) > 0.4


def test_a_step_reads_a_bounded_number_of_tokens_after_a_prompt_of_100_000():
    tokens = Counted(random.Random(0).choices(range(50_000), k=100_000))
    start, repeats, reads = tokens[:70], Repeats(tokens, [8, 4, 2]), []
    for token in start[:66]:
        tokens.append(token)
        tokens.reads, guesses = 0, following(repeats)
        reads.append(tokens.reads)
    assert guesses == start[66:] and max(reads) < 3 * 2100 and max(reads[50:]) < 25
