"""What a case is written with, and how its result is compared with the reference."""
