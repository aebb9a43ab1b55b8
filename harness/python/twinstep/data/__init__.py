"""Users' data: unpacks its files, and tokenizes its text. The program gives it its meaning."""
