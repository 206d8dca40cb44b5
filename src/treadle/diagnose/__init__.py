"""Tools that say why a job is slow, does not learn or does not repeat. Each leaves the job as it found it."""
