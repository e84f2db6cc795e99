"""Workers in processes of their own. An executor says where they are launched; the rest is the same everywhere."""
