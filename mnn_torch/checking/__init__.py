"""What every check of one result against another shares."""
