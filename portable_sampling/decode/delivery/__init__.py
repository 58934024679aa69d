"""Bringing each step's output to the host, without making the next step wait.

`output_queue` is the public class. It sends two kinds of message, `step_result` and `host_events`, to an `inbox`, which
applies them to the requests in the order in which they happened on the device. `transfer` makes the copies.
"""
