"""What follows a step. `Loop` lists these duties in the one order in which it calls them."""
