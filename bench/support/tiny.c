/* Answers every request with two bytes, on the socket that it is given or has inherited. */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int main(int argc, char **argv) {
    static const char answer[] = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nok";
    int listener = 3;
    if (!getenv("LISTEN_FDS")) {
        struct sockaddr_un address = {AF_UNIX};
        strncpy(address.sun_path, argv[2], sizeof address.sun_path - 1);
        listener = socket(AF_UNIX, SOCK_STREAM, 0);
        if (bind(listener, (void *)&address, sizeof address) || listen(listener, 128)) return 1;
    }
    for (char request[8192];;) {
        int client = accept(listener, 0, 0);
        if (read(client, request, sizeof request) > 0) send(client, answer, sizeof answer - 1, MSG_NOSIGNAL);
        close(client);
    }
}
