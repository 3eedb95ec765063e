"""The processes that decode images and videos. A file from outside can crash only one of these."""
