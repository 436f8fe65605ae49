"""The references are the oracle of every kernel, so they are held to Paddle's recorded results."""

from golden_cases import check_golden, each_golden_case


@each_golden_case
def test_reference_matches_paddle(case):
    check_golden(case, "reference")
