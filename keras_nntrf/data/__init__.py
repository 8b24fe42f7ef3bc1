"""Reading and checking of users' data: arrays, frames, dicts and datasets."""
