"""What several ranks add to training. One process imports none of it."""
