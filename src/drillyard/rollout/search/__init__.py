"""A teacher with no model: it finds successful episodes by trial and error. Start reading at `teacher.py`."""
