"""Faults in the ops of the decode step."""

from . import wrong


@wrong("gather_inputs/differential/v1000", r"result\[1\]\[\d+\] is")
def input_positions_count_from_one(right, a):
    ids, positions, slots = right()
    return ids, positions + (slots >= 0), slots


@wrong("begin_step/hard/draft-past-the-limit", r"result\[0\]\[\d\] is \d, but the reference has -1")
def drafts_may_pass_the_length_limit(right, a):
    _, positions, forced = right()
    return a.slots.long(), positions, forced


@wrong("begin_step/hard/budget-spent-inside-a-run", r"result\[2\]\[\d\] is -1")
def the_budget_is_one_token_late(right, a):
    return right(thinking_budgets=a.thinking_budgets + 1)


@wrong("end_step/hard/stop-inside-a-run", r"result\[0\]\[0, 3\] is \d+, but the reference has -1")
def a_stop_inside_a_run_is_missed(right, a):
    return right(num_stop_ids=a.num_stop_ids * 0)


@wrong("end_step/hard/stop-table", r"result\[0\]\[1, 1\] is 1, but the reference has -1")
def stop_sequences_are_read_from_the_first_slot(right, a):
    return right(num_stop_entries=a.num_stop_entries[:1].repeat(len(a.num_stop_entries)))
