"""First-passage times: how long paths take to leave a region."""
