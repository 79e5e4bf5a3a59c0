"""Internal. Installs, undoes and reports fixes, on the standard library alone and knowing no particular fault."""
