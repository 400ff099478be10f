"""Files to logical tensors. Opening reads headers; data is read a window at a time."""
