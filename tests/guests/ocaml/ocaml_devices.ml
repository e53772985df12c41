(* The main loop, timers and block devices of the Nabla library. *)

open Lwt.Syntax
open Nabla

let sleepers () =
  let start = Time.now () in
  let sleeper rank =
    let+ () = Time.sleep_ns (rank * 100_000_000) in
    assert (Time.now () - start >= rank * 100_000_000);
    Printf.printf " %d" rank
  in
  let never = Lwt.map (fun () -> print_string " cancelled") (Time.sleep_ns 1) in
  Lwt.cancel never;
  let paused = Lwt.map (fun () -> print_string "paused") (Lwt.pause ()) in
  let+ () = Lwt.pick [ Lwt.join (paused :: List.map sleeper [ 1; 2; 3 ]); Time.sleep_ns max_int ] in
  print_newline ()

let report action =
  Lwt.catch action (function Device.Error cause -> Lwt.return (print_endline cause) | error -> Lwt.fail error)

let storage () =
  let device = Block.connect "storage" in
  let { Block.sector_size; size_sectors } = Block.get_info device in
  Printf.printf "%d sectors of %d\n" size_sectors sector_size;
  (* Shifted, so that a stub that ignored a Cstruct's offset would show. *)
  let sectors count byte = Cstruct.shift (Cstruct.of_string ("?" ^ String.make (count * sector_size) byte)) 1 in
  let* () = Block.write device 1 [ sectors 1 'a'; Cstruct.empty; sectors 2 'b'; sectors 1 'c' ] in
  let* () = Block.flush device in
  let buffer = sectors 4 '-' in
  let* () = Block.read device 1 [ buffer ] in
  print_endline (String.init 4 (fun sector -> Cstruct.get_char buffer (sector * sector_size)));
  let* () = report (fun () -> Block.read device (size_sectors - 1) [ buffer ]) in
  let* () = report (fun () -> Block.read device (-1) [ buffer ]) in
  report (fun () -> Lwt.return (ignore (Block.connect "other")))

let () = Main.run (Lwt.bind (sleepers ()) storage)
