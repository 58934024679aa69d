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


@wrong("begin_step/hard/closed-by-another-marker", r"result\[2\]\[2\] is \d+, but the reference has -1")
def a_draft_closes_a_block_only_with_the_forced_marker(right, a):
    return right(think_close=None)


@wrong("end_step/hard/closed-by-another-marker", r"thinking_opened\[0\] is 1, but the reference has -1")
def only_the_first_closing_marker_is_read(right, a):
    return right(think_close=a.think_close[:1])


@wrong("end_step/hard/stop-inside-thinking", r"result\[0\]\[1, 5\] is \d+, but the reference has -1")
def stops_are_ignored_for_a_whole_run_that_began_in_a_block(right, a):
    counts = (a.stops_while_thinking != 0) | (a.thinking_opened < 0)
    return right(num_stop_ids=a.num_stop_ids * counts, num_stop_entries=a.num_stop_entries * counts)


@wrong("gather_inputs/hard/placeholder-ids", r"finish\[2\] is 0, but the reference has 3")
def a_request_without_an_input_keeps_running(right, a):
    return right(finish=a.finish.clone())


@wrong("end_step/hard/slot-named-twice", r"result\[0\]\[0, 0\] is -1, but the reference has 4")
def the_last_entry_of_a_slot_counts(right, a):
    return tuple(result.flip(0) for result in right(slots=a.slots.flip(0), tokens=a.tokens.flip(0)))


@wrong("accept_drafts/hard/draft-wider-than-the-token", r"result\[0\]\[0, 1\] is 5, but the reference has -1")
def drafts_are_narrowed_to_the_tokens_dtype(right, a):
    return right(drafts=a.drafts.to(a.sampled.dtype))


@wrong("find_repetitions/hard/prompt-and-minimum-length", r"result\[1\] is 1, but the reference has 2")
def the_prompt_counts_towards_a_repetition(right, a):
    return right(prompt_lengths=a.prompt_lengths * 0)


@wrong("end_step/hard/repetition-among-other-ends", r"result\[0\]\[0, 2\] is 7, but the reference has -1")
def a_run_goes_on_after_its_repetition(right, a):
    return right(repeated_after=a.repeated_after + (a.repeated_after > 0))
