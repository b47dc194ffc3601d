"""The epoch driver and its two learners: TAGI's update, and Adam."""
