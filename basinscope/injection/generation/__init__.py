"""`inject generate`: decoding under steering, and the measures of its text."""
