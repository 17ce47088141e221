"""How the services find, trust and understand each other."""
