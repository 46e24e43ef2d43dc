"""The ten families.

Buckets hold raw facts and know no settings. Only `project-screening` counts every study: the
row of a stage or a member covers the studies that it touched, and views subtract for the rest.
"""
