import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedlab.clients.describe.coarsening import coarse_numbers, level_counts
from fedlab.protocol.disclosure import Disclosure

RULES = Disclosure(min_count=5)
values = st.sampled_from([0.0, 0.0, 0.0, 1.0, np.nan]) | st.integers(-30, 30).map(float)


@given(st.lists(values, min_size=5, max_size=80).map(np.array))
def test_every_value_is_shared_and_ranks_move_little(column):
    found, known = coarse_numbers(column, np.arange(len(column)), RULES), column[column == column]
    counts = [*np.unique(found.ranked, return_counts=True)[1], len(column) - len(found.ranked)]
    assert not RULES.too_few(np.array(counts)).any()
    assert found.changed or (
        np.array_equal(found.values, known) and len(found.ranked) == len(known)
    )
    assert np.isclose(found.ranked.sum(), found.values.sum())
    for cut in range(-30, 31):
        assert abs((found.ranked < cut).sum() - (known < cut).sum()) <= 12


@given(st.lists(st.integers(0, 5), min_size=5, max_size=60).map(np.array))
def test_counts_keep_their_total_and_are_exact_unless_they_say_otherwise(slots):
    counts, unsure = level_counts(slots, 6, np.arange(len(slots)), RULES)
    assert counts.sum() == len(slots) and not RULES.too_few(counts).any()
    sure = ~unsure & (np.arange(6) != 4)  # "other" is what it says
    assert (counts == np.bincount(slots, minlength=6))[sure].all()


def test_a_few_values_beside_a_common_one_leave_no_trace_in_the_sum():
    column = np.array([0.0] * 50 + [987654.0, 3.0])
    assert not coarse_numbers(column, np.arange(52), RULES).values.any()
