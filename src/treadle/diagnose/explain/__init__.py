"""`explain`: replays a run to a NaN or a spike, and makes that step again in other ways to find its cause."""
