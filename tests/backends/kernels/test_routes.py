from pathlib import Path

from decode_interpreter import in_interpreter


def test_every_route_of_the_draw():
    assert "[100%]" in in_interpreter("-m", "pytest", "-q", Path(__file__).with_name("interpreted_routes.py"))
