"""What do given predictions cost under an objective?"""
