"""`analyze probe`, and the algorithms that only it uses."""
