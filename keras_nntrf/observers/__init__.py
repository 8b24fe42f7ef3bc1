"""What watches a training from outside: backups, callbacks and the progress bar."""
