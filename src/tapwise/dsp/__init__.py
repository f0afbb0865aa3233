"""Signal processing that the tasks and engines share."""
