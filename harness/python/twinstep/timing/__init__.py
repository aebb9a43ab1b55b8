"""Times a script's steps, for `bench` and `gate --judge`."""
