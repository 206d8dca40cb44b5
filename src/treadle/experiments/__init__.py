"""What comes after a run, or of many: comparing, reporting, tracking and exporting."""
