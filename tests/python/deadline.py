# Seconds after which a process counts as hung: far more than a slow and busy machine needs.
HUNG = 1500
