"""The description of a model that an architecture plugin fills in. It is frozen, picklable and free of torch."""
