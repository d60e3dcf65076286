"""What chat, Responses and Messages share. Clients mix the three's tools and parts, so each route takes them all."""
