"""Working with runs' results: comparing, reporting, tracking and exporting."""
