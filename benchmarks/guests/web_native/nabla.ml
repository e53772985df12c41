(** The devices of unikernels/web, made of Linux's sockets and files, so that the same source runs natively. *)

open Lwt.Syntax
module Device = Device

module Main = struct
  let run = Lwt_main.run
end

module Time = struct
  let now () = int_of_float (Unix.gettimeofday () *. 1e9)
  let sleep_ns duration = Lwt_unix.sleep (float_of_int duration /. 1e9)
end

module Block = struct
  type t = Cstruct.t
  type info = { sector_size : int; size_sectors : int }

  (* Mapped, so a read costs no system call, as a guest's cached one doesn't. *)
  let connect _ =
    let file = Unix.openfile Sys.argv.(1) [ O_RDONLY ] 0 in
    Cstruct.of_bigarray (Bigarray.array1_of_genarray (Unix.map_file file Char C_layout false [| -1 |]))

  let get_info disk = { sector_size = 512; size_sectors = Cstruct.length disk / 512 }

  let read disk sector buffers =
    let fill offset buffer =
      Cstruct.blit disk offset buffer 0 (Cstruct.length buffer);
      offset + Cstruct.length buffer
    in
    ignore (List.fold_left fill (sector * 512) buffers);
    Lwt.return_unit

  let write _ _ _ = Device.fail "the archive is read-only"
  let flush _ = Lwt.return_unit
end

module Tcp = struct
  type t = Lwt_unix.file_descr

  (* What is written is gathered until the next read, as a guest's TCP sends only when its threads all wait. *)
  type flow = { socket : Lwt_unix.file_descr; output : Lwt_io.output_channel }

  let connect _ ~port:_ _ =
    let socket = Unix.socket PF_INET SOCK_STREAM 0 in
    Sys.set_signal Sys.sigpipe Signal_ignore;
    Unix.bind socket (ADDR_INET (Unix.inet_addr_any, 8080));
    Unix.listen socket 1024;
    Lwt_unix.of_unix_file_descr ~blocking:false socket

  let address _ = "0.0.0.0:8080"

  let rec accept listener serve =
    let* socket, _ = Lwt_unix.accept listener in
    Lwt_unix.setsockopt socket TCP_NODELAY true;
    let output = Lwt_io.of_fd ~mode:Output socket in
    Lwt.dont_wait (fun () -> Lwt.finalize (fun () -> serve { socket; output }) (fun () -> Lwt_io.close output)) ignore;
    accept listener serve

  let listen listener serve = Lwt.async (fun () -> accept listener serve)

  let read flow (buffer : Cstruct.t) =
    let* () = Lwt_io.flush flow.output in
    Lwt_bytes.read flow.socket buffer.buffer buffer.off buffer.len

  let write flow (buffer : Cstruct.t) = Lwt_io.write_from_bigstring flow.output buffer.buffer buffer.off buffer.len
end
