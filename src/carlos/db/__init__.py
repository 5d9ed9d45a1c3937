"""The box's own records: the catalog, the timers, the journal and the meter."""
