bitmill_test(text USES io text)
