"""`report.html`: one page that needs no script, no other file and no network."""
