"""`inject lens`: the tokens that a vector stands for."""
