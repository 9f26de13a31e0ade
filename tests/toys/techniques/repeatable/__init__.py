"""Does the same request give the same bits each time?"""
