"""From the containers that users have to checked rows."""
