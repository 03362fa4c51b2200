"""The models family: whole models from their own packages, by each route, in wall time."""
